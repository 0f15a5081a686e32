//! The zkCli-style node commands, and `server`.

use nix::sys::signal::Signal;
use serde_json::json;
use zk_recipes_testkit::Direction;

use crate::support::*;

#[tokio::test]
async fn nodes_are_created_listed_changed_and_deleted() {
    let context = TestContext::new().await;
    assert_eq!(context.run_ok(&["create", "-p", "/a/b/", "-1"]).await, "/a/b\n");
    assert_eq!(context.run_ok(&["--namespace", "a", "create", "-s", "/b/"]).await, "/b/0000000000\n");
    context.run_ok(&["create", "/a/b-2"]).await;
    assert_eq!(context.run_ok(&["ls", "/a/"]).await, "b\nb-2\n");
    assert_eq!(context.run_ok(&["ls", "-R", "/a"]).await, "/a\n/a/b\n/a/b/0000000000\n/a/b-2\n");
    assert_eq!(context.run_json(&["ls"]).await, json!(["a", "zookeeper"]));
    assert_eq!(context.run_ok(&["get", "/a/b"]).await, "-1");
    assert_eq!(context.run_json(&["set", "-v", "0", "/a/b", "é"]).await["stat"]["version"], 1);
    assert_eq!(context.run_json(&["get", "/a/b"]).await["data"], "é");
    assert!(context.run_ok(&["stat", "/a"]).await.ends_with("data_length = 0\nnum_children = 2\n"));

    assert_fails(&mut context.build_command(&["set", "-v", "0", "/a/b", "x"]), 1, "expected version").await;
    // The arguments that result from an unset shell variable.
    assert_fails(&mut context.build_command(&["set", "/a/b"]), 2, "<DATA>").await;
    assert_fails(&mut context.build_command(&["deleteall", "/a/"]), 2, "must not end with").await;
    assert_fails(&mut context.build_command(&["delete", "/a"]), 1, "/a has children").await;
    assert_fails(&mut context.build_command(&["deleteall", "/"]), 1, "--allow-root").await;
    context.run_ok(&["delete", "/a/b-2"]).await;
    assert_eq!(context.run_ok(&["deleteall", "/a/b"]).await, "2 deleted\n");
    assert_eq!(context.run_json(&["deleteall", "--allow-root", "/"]).await["deleted"], 1);
    for command in ["ls", "get", "stat", "delete", "deleteall"] {
        assert_fails(&mut context.build_command(&[command, "/a"]), 1, "no node at /a").await;
    }
}

#[tokio::test]
async fn data_round_trips_byte_for_byte() {
    let context = TestContext::new().await;
    let bytes: Vec<u8> = (0..=255).cycle().take(1_000_000).chain(*b"\r\n").collect();
    for (arguments, data) in
        [(&["create", "/n", "-"][..], &bytes[..]), (&["set", "/n", "-"], b""), (&["set", "/n", "-"], b"\xff\n")]
    {
        assert!(context.run_with_stdin(arguments, data).await.status.success());
        assert!(context.run_with_stdin(&["get", "/n"], b"").await.stdout == data);
    }
    assert_eq!(context.run_json(&["get", "/n"]).await["data_base64"], "/wo=");
    assert_eq!(context.run_with_stdin(&["set", "/n", "-"], &vec![0; 3 << 20]).await.status.code(), Some(1));
    assert_eq!(context.zk.get("/n").await.unwrap().data, b"\xff\n");
    let output = context.run_with_stdin(&["create", "/m"], b"unread").await;
    assert!(String::from_utf8(output.stderr).unwrap().contains("pass - as DATA"));
}

#[tokio::test]
async fn watch_prints_changes_and_ephemeral_node_exists_until_interrupt() {
    let context = TestContext::new().await;
    context.run_ok(&["create", "-p", "/a/first", "1"]).await;
    let mut get = context.spawn_zkr(&["get", "-w", "/a/first"]);
    let mut ls = context.spawn_zkr(&["ls", "-w", "/a"]);
    assert_eq!((get.read_line().await, ls.read_line().await), ("1".into(), "+ first".into()));
    for value in ["2", "3"] {
        context.run_ok(&["set", "/a/first", value]).await;
        assert_eq!(get.read_line().await, value);
    }
    for is_interrupted in [true, false] {
        let mut ephemeral = context.spawn_zkr(&["create", "-e", "/a/second"]);
        assert_eq!((ephemeral.read_line().await, ls.read_line().await), ("/a/second".into(), "+ second".into()));
        if is_interrupted {
            ephemeral.send_signal(Signal::SIGINT)
        } else {
            context.zk.delete("/a/second").await.unwrap()
        }
        assert_eq!(ephemeral.wait_for_exit().await, Some(if is_interrupted { 0 } else { 123 }));
        assert_eq!((context.zk.exists("/a/second").await.unwrap(), ls.read_line().await), (None, "- second".into()));
    }
}

#[tokio::test]
async fn credentials_are_read_from_environment_or_file_with_bom_and_crlf() {
    let context = TestContext::new().await;
    assert!(
        context
            .build_command(&["create", "/private", "x"])
            .env("ZKR_AUTH", "ann:pass:word")
            .status()
            .await
            .unwrap()
            .success()
    );
    assert_fails(&mut context.build_command(&["get", "/private"]), 1, "permission denied").await;
    assert_fails(&mut context.build_command(&["ls", "-R", "/"]), 1, "permission denied on /private").await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let get = ["get", "/private", "--auth-file", file.path().to_str().unwrap()];
    for text in ["ann:pass:word", "ann:pass:word\n", "\u{feff}ann:pass:word\r\n\r\n"] {
        std::fs::write(&file, text).unwrap();
        assert_eq!(context.run_ok(&get).await, "x");
    }
    std::fs::write(&file, "hunter2").unwrap();
    assert_fails(&mut context.build_command(&get), 1, "must contain one line, user:password").await;
}

#[tokio::test]
async fn invalid_input_and_unreachable_server_print_single_line_error() {
    let mut context = TestContext::new().await;
    let stalled_proxy = context.cluster.proxy().unwrap();
    stalled_proxy.stall(Direction::Both);
    assert_fails(
        &mut build_command(&stalled_proxy.connect_string(), &["lock", "/a", "--", "true"]),
        125,
        "no response",
    )
    .await;
    context.cluster.kill(0);
    for (arguments, expected_code, expected_message) in [
        (&["ls"][..], 1, "cannot connect to ZooKeeper at 127.0.0.1:"),
        (&["ls", "a"], 2, "must start with '/'"),
        (&["ls", "/\x1b[2J"], 2, "U+001B"),
        (&["create", "-s", "a"], 1, "must start with '/'"),
        (&["lsx"], 2, "lsx"),
        (&["lock", "/a"], 2, "<CMD>"),
        (&["lock", "--policy", "lifo", "/a", "--", "true"], 2, "expected fifo,"),
        (&["lock", "--timeout", "soon", "/a", "--", "true"], 2, "expected a duration"),
        (&["--connect", "host:port", "ls"], 1, "\"host:port\" is not"),
        (&["--auth-file", "/no/such/file", "ls"], 1, "cannot read /no/such/file"),
    ] {
        assert_fails(&mut context.build_command(arguments), expected_code, expected_message).await;
    }
}

#[tokio::test]
async fn broken_pipe_exits_successfully() {
    let context = TestContext::new().await;
    for arguments in [&["ls", "-R", "/"][..], &["get", "-w", "/"], &["completions", "bash"], &["--help"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output =
            soon(context.build_command(arguments).stdout(writer).spawn().unwrap().wait_with_output()).await.unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]), "{arguments:?}");
    }
    assert!(context.run_ok(&["completions", "zsh"]).await.contains("deleteall"));
}

#[tokio::test]
async fn server_runs_until_interrupted() {
    let mut server = ZkrProcess::spawn(&mut build_command("unused", &["server", "--nodes", "3", "--port", "0"]));
    let connect_string = server.read_line().await;
    let (_, port) = connect_string.rsplit_once(':').unwrap();
    assert_eq!(connect_string.split(',').count(), 3);
    assert_eq!(build_command(&connect_string, &["ls"]).output().await.unwrap().stdout, b"zookeeper\n");
    assert_fails(&mut build_command("unused", &["server", "--port", port]), 1, "cannot listen on").await;
    server.send_signal(Signal::SIGINT);
    assert_eq!(server.wait_for_exit().await, Some(0));
    assert!(connect_string.split(',').all(|address| std::net::TcpStream::connect(address).is_err()));
}
