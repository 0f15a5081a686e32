//! Output formatting. Text from the server is escaped, so that it cannot control the terminal.

use std::fmt::{Display, Write as _};
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use base64::Engine;
use serde_json::{Map, Value, json};
use zk_recipes::Stat;

const MAX_COLUMN_WIDTH: usize = 60;
/// The end of the year 9999, which is the latest time that `humantime` can format.
const MAX_TIMESTAMP_MILLIS: i64 = 253_402_300_799_999;

/// Returns true for control characters, bidirectional formatting characters, and line and paragraph separators.
fn needs_escaping(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape_bytes(bytes: &[u8], allowed_characters: &[char]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if needs_escaping(character) && !allowed_characters.contains(&character) {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Returns `bytes` as a single line that is safe to print on a terminal.
pub fn escape_line(bytes: impl AsRef<[u8]>) -> String {
    escape_bytes(bytes.as_ref(), &[])
}

/// Prints `message` to standard error as one escaped line.
pub fn print_diagnostic(message: impl Display) {
    let _ = writeln!(io::stderr(), "zkr: {}", escape_line(message.to_string()));
}

/// Asks `question` on the terminal, and returns true if the user agrees.
pub fn confirm(question: &str) -> Result<bool> {
    print_diagnostic(format_args!("{question} [y/N]"));
    let response = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(matches!(response.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// Buffered standard output.
pub struct Output {
    pub is_json: bool,
    is_terminal: bool,
    stdout: BufWriter<Stdout>,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, is_terminal: io::stdout().is_terminal(), stdout: BufWriter::new(io::stdout()) }
    }

    /// Escapes `text` only on a terminal. Scripts get exact names, in which ZooKeeper allows no control characters.
    pub fn write_line(&mut self, text: &str) -> Result<()> {
        if self.is_terminal {
            writeln!(self.stdout, "{}", escape_line(text))?;
        } else {
            writeln!(self.stdout, "{text}")?;
        }
        Ok(())
    }

    /// Writes `data` unchanged, except on a terminal, where it is escaped and its last line is terminated.
    pub fn write_data(&mut self, data: &[u8], appends_newline: bool) -> Result<()> {
        let mut needs_newline = appends_newline;
        if self.is_terminal {
            let text = escape_bytes(data, &['\n', '\t']);
            self.write_bytes(text.as_bytes())?;
            needs_newline |= !text.is_empty() && !text.ends_with('\n');
        } else {
            self.write_bytes(data)?;
        }
        if needs_newline {
            self.write_bytes(b"\n")?;
        }
        Ok(())
    }

    pub fn write_json(&mut self, value: &Value) -> Result<()> {
        let mut text = String::new();
        for character in value.to_string().chars() {
            if needs_escaping(character) {
                write!(text, "\\u{:04x}", u32::from(character))?;
            } else {
                text.push(character);
            }
        }
        self.write_line(&text)
    }

    /// Writes the result of `build_json` under `--json`, and `text` otherwise.
    pub fn write_record(&mut self, text: &str, build_json: impl FnOnce() -> Value) -> Result<()> {
        if self.is_json { self.write_json(&build_json()) } else { self.write_line(text) }
    }

    /// The cells of `rows` must already be escaped. A cell longer than `MAX_COLUMN_WIDTH` widens only its own row.
    pub fn write_table<const N: usize>(&mut self, header: [&str; N], mut rows: Vec<[String; N]>) -> Result<()> {
        rows.insert(0, header.map(String::from));
        let widths: [usize; N] = std::array::from_fn(|column| {
            let max_cell_width = rows.iter().map(|row| row[column].chars().count()).max();
            max_cell_width.unwrap_or(0).min(MAX_COLUMN_WIDTH)
        });
        for row in &rows {
            let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}  ")).collect();
            self.write_line(line.trim_end())?;
        }
        Ok(())
    }

    pub fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.stdout.write_all(bytes)?)
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.stdout.flush()?)
    }
}

/// Adds the field `data` to `object`. If `data` is not UTF-8, that field is null and `data_base64` contains it.
pub fn add_data_fields(mut object: Value, data: &[u8]) -> Value {
    let text = str::from_utf8(data).ok();
    object["data"] = json!(text);
    if text.is_none() {
        object["data_base64"] = base64::prelude::BASE64_STANDARD.encode(data).into();
    }
    object
}

pub fn format_stat(stat: &Stat) -> Map<String, Value> {
    // Ids are strings, because many JSON parsers would round 64-bit numbers.
    let format_id = |id: i64| Value::from(format!("{id:#x}"));
    let format_time = |millis: i64| {
        let since_epoch = Duration::from_millis(millis.clamp(0, MAX_TIMESTAMP_MILLIS) as u64);
        Value::from(humantime::format_rfc3339_millis(UNIX_EPOCH + since_epoch).to_string())
    };
    let fields = [
        ("czxid", format_id(stat.czxid)),
        ("ctime", format_time(stat.ctime)),
        ("mzxid", format_id(stat.mzxid)),
        ("mtime", format_time(stat.mtime)),
        ("pzxid", format_id(stat.pzxid)),
        ("version", stat.version.into()),
        ("cversion", stat.cversion.into()),
        ("aversion", stat.aversion.into()),
        ("ephemeral_owner", format_id(stat.ephemeral_owner)),
        ("data_length", stat.data_length.into()),
        ("num_children", stat.num_children.into()),
    ];
    fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
