//! Wraps text for a terminal or a comment.

/// Lines of at most `width` columns, broken between words where that can be done.
pub fn folded(text: &str, width: usize) -> Vec<String> {
    let mut lines = vec![String::new()];
    let fits = |line: &str, more: &str| {
        console::measure_text_width(line) + console::measure_text_width(more) <= width
    };
    for word in text.split_inclusive(' ') {
        if lines.last().is_some_and(|line| !line.is_empty() && !fits(line, word.trim_end())) {
            lines.push(String::new());
        }
        for character in word.chars().map(String::from) {
            match lines.last_mut() {
                Some(line) if character == " " || fits(line, &character) => *line += &character,
                _ => lines.push(character),
            }
        }
    }
    lines.iter().map(|line| line.trim_end().to_owned()).collect()
}
