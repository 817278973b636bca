//! What is wrong with the configuration, and where.

use facts::text::Text;
use std::fmt;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub file: PathBuf,
    pub line: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    Layers(#[from] confique::Error),
    #[error("{}: {problem}", Text::from(file.as_path()))]
    File { file: PathBuf, problem: String },
    #[error("{at}: {problem}")]
    Syntax { at: Origin, problem: String },
    #[error("{at}: {key}: {problem}")]
    Key { at: Origin, key: Text, problem: String },
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", Text::from(self.file.as_path()), self.line)
    }
}
