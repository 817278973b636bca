//! A maintenance window, such as "Mon-Fri 22:00-04:00 Europe/Berlin".

use std::fmt;

use facts::text::Text;
use jiff::Timestamp;
use jiff::tz::TimeZone;

const DAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    given: String,
    /// The days on which it opens, from Monday.
    days: [bool; 7],
    /// Minutes after midnight.
    opens: i32,
    closes: i32,
    /// None means the machine's own.
    zone: Option<TimeZone>,
}

impl Window {
    pub fn contains(&self, moment: Timestamp) -> bool {
        let local = moment.to_zoned(self.zone.clone().unwrap_or_else(TimeZone::system));
        let today = local.weekday().to_monday_zero_offset() as usize;
        let now = i32::from(local.hour()) * 60 + i32::from(local.minute());
        match self.opens < self.closes {
            true => self.days[today] && (self.opens..self.closes).contains(&now),
            false => {
                self.days[today] && now >= self.opens
                    || self.days[(today + 6) % 7] && now < self.closes
            }
        }
    }
}

fn minutes(time: &str) -> Option<i32> {
    let (hour, minute) = time.split_once(':')?;
    let (hour, minute) =
        (hour.parse::<u8>().ok()?, minute.parse::<u8>().ok().filter(|it| *it < 60)?);
    Some(i32::from(hour) * 60 + i32::from(minute)).filter(|it| *it <= 24 * 60)
}

fn day(name: &str) -> Option<usize> {
    DAYS.iter().position(|day| name.len() >= 2 && day.starts_with(&name.to_lowercase()))
}

support::serialize_as_text!(Window);

impl std::str::FromStr for Window {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, Self::Err> {
        let shown = Text::from(given);
        let unusable = || format!("{shown:?} is not a window such as \"Sat,Sun 02:00-05:00 UTC\"");
        let words: Vec<&str> = given.split_whitespace().collect();
        let at = words.iter().position(|it| it.contains(':')).ok_or_else(unusable)?;
        let (opens, closes) = words[at].split_once('-').ok_or_else(unusable)?;
        let (opens, closes) = minutes(opens).zip(minutes(closes)).ok_or_else(unusable)?;
        if opens == closes {
            return Err(format!("{shown:?} ends as it begins; a whole day is 00:00-24:00"));
        }
        let mut days = [at == 0; 7];
        for range in words[..at].iter().flat_map(|it| it.split(',')).filter(|it| !it.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = day(first).zip(day(last)).ok_or_else(unusable)?;
            (0..=(last + 7 - first) % 7).for_each(|offset| days[(first + offset) % 7] = true);
        }
        let zone = match words[at + 1..] {
            [] => None,
            [name] => Some(TimeZone::get(name).map_err(|_| {
                format!("{:?} is no time zone that this machine knows", Text::from(name))
            })?),
            _ => return Err(unusable()),
        };
        let window = Self { given: words.join(" "), days, opens, closes, zone };
        days.contains(&true).then_some(window).ok_or_else(unusable)
    }
}

impl fmt::Display for Window {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.given.fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use std::str::FromStr;

    use super::*;

    #[test]
    fn a_window_over_midnight_belongs_to_the_day_that_it_opens_on() {
        let window = Window::from_str("mo, Thu-Fri 22:00-04:00 UTC").unwrap();
        // The 4th is a Friday.
        let open = |time: &str| window.contains(format!("2030-01-{time}Z").parse().unwrap());
        assert!(open("04T22:00") && open("05T03:59") && open("07T23:00"));
        assert!(!open("04T21:59") && !open("05T04:00") && !open("05T23:00") && !open("03T01:00"));
        for bad in
            ["", "2am-5am", "Sat", "S 1:00-2:00", "1:00-1:00", "1:00-25:00", "1:00-2:00 Mars"]
        {
            assert!(Window::from_str(bad).is_err(), "{bad}");
        }
    }
}
