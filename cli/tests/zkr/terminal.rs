//! `zkr` on a terminal.

use std::process::Stdio;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use zk_recipes::StrictFifo;

use crate::support::*;

/// Runs a shell script on a pseudo-terminal, with `$ZKR` set.
struct Terminal {
    child: Child,
    screen: Vec<u8>,
}

impl Terminal {
    fn spawn(context: &TestContext, script: &str) -> Self {
        let mut command = Command::new("python3");
        command.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])", "sh", "-c", script]);
        command.env("ZKR", env!("CARGO_BIN_EXE_zkr")).env("ZKR_CONNECT", context.cluster.connect_string());
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        Self { child, screen: Vec::new() }
    }

    async fn wait_for_text(&mut self, text: &str) {
        while !String::from_utf8_lossy(&self.screen).contains(text) {
            let byte_count = soon(self.child.stdout.as_mut().unwrap().read_buf(&mut self.screen)).await.unwrap();
            assert!(byte_count > 0, "no {text:?} in {:?}", String::from_utf8_lossy(&self.screen));
        }
    }

    async fn send_keys(&mut self, keys: &str) {
        self.child.stdin.as_mut().unwrap().write_all(keys.as_bytes()).await.unwrap();
    }
}

#[tokio::test]
async fn lock_reports_holder_and_transfers_terminal_to_command() {
    let context = TestContext::new().await;
    let guard = context.zk.rw_lock("/l", StrictFifo).unwrap().with_holder_data("web-1").write().await.unwrap();
    let script = r#"$ZKR lock /l -- sh -c 'read a; echo "got $a"; read b; echo "got $b"'; read c; echo "then $c""#;
    let mut terminal = Terminal::spawn(&context, script);
    terminal.wait_for_text("waiting for /l, held by web-1").await;
    drop(guard);
    for (keys, expected) in [("one\n", "got one"), ("\x1atwo\n", "got two"), ("three\n", "then three")] {
        terminal.send_keys(keys).await;
        terminal.wait_for_text(expected).await;
    }
}

#[tokio::test]
async fn control_characters_are_escaped_on_terminal() {
    let context = TestContext::new().await;
    let data = ["a\x1b]0;title\x07\u{9b}2J\rb\n".as_bytes(), b"\xff"].concat();
    context.zk.create("/n/x\u{202e}y").data("\u{9b}\x7f").with_parents().await.unwrap();
    context.zk.set("/n", data).await.unwrap();
    let mut terminal =
        Terminal::spawn(&context, "$ZKR get /n; $ZKR ls /n; $ZKR get --json \"/n/$($ZKR ls /n)\"; echo done");
    terminal.wait_for_text("done").await;
    let screen = String::from_utf8(terminal.screen).unwrap().replace("\r\n", "\n");
    assert!(screen.starts_with("a\\u{1b}]0;title\\u{7}\\u{9b}2J\\rb\n\\xff\nx\\u{202e}y\n{"), "{screen}");
    assert!(screen.contains("\\u009b\\u007f") && screen.chars().all(|c| c == '\n' || c == ' ' || c.is_ascii_graphic()));
}

#[tokio::test]
async fn background_command_gets_terminal_after_fg() {
    let context = TestContext::new().await;
    let job = r#"$ZKR lock /l -- sh -c 'echo started; read a; echo "got $a"'"#;
    let mut terminal = Terminal::spawn(&context, &format!("set -m; {job} & read go; fg >/dev/null"));
    terminal.wait_for_text("started").await;
    terminal.send_keys("go\nlater\n").await;
    terminal.wait_for_text("got later").await;
}

#[tokio::test]
async fn break_requires_confirmation_and_keeps_successor() {
    let context = TestContext::new().await;
    let lock = context.zk.mutex("/l").unwrap().with_holder_data("web-1");
    let first = lock.lock().await.unwrap();
    let mut terminal = Terminal::spawn(&context, "$ZKR break /l; $ZKR break /l; $ZKR break /l");
    terminal.wait_for_text("[y/N]").await;
    terminal.screen.clear();
    terminal.send_keys("\n").await;
    terminal.wait_for_text("nothing was removed").await;
    terminal.wait_for_text("[y/N]").await;
    first.release().await.unwrap();
    let second = lock.lock().await.unwrap();
    terminal.screen.clear();
    terminal.send_keys(" Y\n").await;
    terminal.wait_for_text("already gone: web-1").await;
    terminal.wait_for_text("[y/N]").await;
    assert_eq!(second.loss(), None);
    terminal.send_keys("yes\n").await;
    soon(second.lost()).await;
}
