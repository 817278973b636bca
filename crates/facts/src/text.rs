//! Bytes from outside (paths, process names, error output) that are always shown as inert text.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Displays and serialises with `\\` for a backslash and `\xNN` for each byte of anything that
/// is not UTF-8 or could steer a terminal. The escaping is reversible.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Text(Vec<u8>);

impl Text {
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().to_vec())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// The bytes themselves, if they are UTF-8. Not for display.
    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0).unwrap_or_default()
    }

    /// As one word of a shell command.
    pub fn quoted(&self) -> String {
        let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-@:+".contains(byte);
        if self.0.iter().all(plain) && !self.0.is_empty() {
            return self.to_string();
        }
        // Inside $'...', bash reads our escapes as we mean them.
        format!("$'{}'", self.to_string().replace('\'', "\\x27"))
    }

    pub fn unescape(escaped: &str) -> Option<Self> {
        let mut bytes = Vec::with_capacity(escaped.len());
        let mut rest = escaped;
        while let Some((plain, escape)) = rest.split_once('\\') {
            bytes.extend(plain.as_bytes());
            if let Some(after) = escape.strip_prefix('\\') {
                bytes.push(b'\\');
                rest = after;
            } else {
                let (digits, after) = escape.strip_prefix('x')?.split_at_checked(2)?;
                bytes.push(u8::from_str_radix(digits, 16).ok()?);
                rest = after;
            }
        }
        bytes.extend(rest.as_bytes());
        Some(Self(bytes))
    }
}

/// Control characters, line separators, and the marks that reorder what is displayed.
fn steers(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A sentence from outside, such as an error, made safe to embed in one of ours.
pub fn one_line(message: impl fmt::Display) -> String {
    format!("{message:#}").trim().chars().map(|c| if steers(c) { ' ' } else { c }).collect()
}

/// "a, b, c and 7 more": a list that stays short enough for one line.
pub fn listed<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(5).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

impl fmt::Display for Text {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = |out: &mut fmt::Formatter<'_>, bytes: &[u8]| {
            bytes.iter().try_for_each(|byte| write!(out, "\\x{byte:02x}"))
        };
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    '\\' => out.write_str("\\\\")?,
                    _ if steers(character) => {
                        hex(out, character.encode_utf8(&mut [0; 4]).as_bytes())?;
                    }
                    _ => out.write_char(character)?,
                }
            }
            hex(out, chunk.invalid())?;
        }
        Ok(())
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "\"{self}\"")
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl From<&Path> for Text {
    fn from(path: &Path) -> Self {
        Self::new(path.as_os_str().as_bytes())
    }
}

impl From<PathBuf> for Text {
    fn from(path: PathBuf) -> Self {
        path.as_path().into()
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::unescape(&String::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("a backslash must start \\\\ or \\xNN"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_could_steer_a_terminal() {
        let text = Text::new(b"caf\xc3\xa9\n\x1b[2J\xff\\\xe2\x80\xae");
        assert_eq!(text.to_string(), r"café\x0a\x1b[2J\xff\\\xe2\x80\xae");
    }

    #[test]
    fn a_shell_reads_a_quoted_word_back_whole() {
        let word = Text::new(b"a b'; echo $(id) \\x41\n\xff1");
        let echoed = std::process::Command::new("bash")
            .args(["-c", &format!("printf %s {}", word.quoted())])
            .output();
        assert_eq!(echoed.unwrap().stdout, word.as_bytes());
    }

    proptest::proptest! {
        #[test]
        fn any_bytes_survive_json(bytes: Vec<u8>) {
            let text = Text::new(bytes);
            assert!(!text.to_string().chars().any(char::is_control));
            let json = serde_json::to_string(&text).unwrap();
            assert_eq!(serde_json::from_str::<Text>(&json).unwrap(), text);
        }
    }
}
