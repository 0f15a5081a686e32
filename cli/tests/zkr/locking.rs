//! `lock`, `elect` and `queue`.

use nix::sys::signal::Signal;
use zk_recipes::{Fairness, StrictFifo};
use zk_recipes_testkit::{Direction, Proxy};

use crate::support::*;

/// Spawns a child process, prints a line, and blocks.
const BLOCKING_SCRIPT: &str = "sleep 600 & echo started; wait";

#[tokio::test]
async fn lock_passes_arguments_and_fencing_token_and_returns_exit_code() {
    let context = TestContext::new().await;
    assert_eq!(context.run_ok(&["lock", "/l", "--", "echo", "$HOME; *", "--json"]).await, "$HOME; * --json\n");
    assert_eq!(context.run_with_stdin(&["lock", "/l", "--", "cat"], b"input").await.stdout, b"input");
    let mut tokens = Vec::new();
    for subcommand in
        [&["lock"][..], &["lock", "--mutex"], &["lock", "--kazoo", "--timeout", "0"], &["elect", "--timeout=1.5"]]
    {
        let token = context.run_ok(&[subcommand, &["/l", "--", "printenv", "ZKR_FENCING_TOKEN"]].concat()).await;
        tokens.push(token.trim().parse::<u64>().unwrap());
    }
    assert!(tokens.is_sorted_by(|a, b| a < b));
    assert_eq!(
        context.spawn_zkr(&["lock", "/l", "--", "sh", "-c", "sleep 600 & exit 7"]).wait_for_exit().await,
        Some(7)
    );
    assert_fails(
        &mut context.build_command(&["lock", "/l", "--", "no-such-program"]),
        127,
        "cannot run no-such-program",
    )
    .await;
    assert_fails(&mut context.build_command(&["lock", "/l", "--", "/"]), 126, "cannot run /").await;
    assert_eq!(context.cluster.ephemeral_count().await.unwrap(), 0);
}

#[tokio::test]
async fn lock_is_released_before_exit_with_high_latency() {
    let context = TestContext::new().await;
    let proxy = Proxy::new([context.cluster.address(0); 3]).unwrap();
    proxy.delay(std::time::Duration::from_millis(350));
    let output = soon(build_command(&proxy.connect_string(), &["lock", "/l", "--", "true"]).output()).await.unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert_eq!(context.cluster.ephemeral_count().await.unwrap(), 0);
}

#[tokio::test]
async fn waiter_deletes_its_node_on_timeout_or_interrupt() {
    let context = TestContext::new().await;
    let _reader = context.zk.rw_lock("/l", StrictFifo).unwrap().read().await.unwrap();
    let _leader = context.zk.election("/e").unwrap().campaign("first").await.unwrap();
    context.run_ok(&["lock", "--read", "/l", "--", "true"]).await;
    for (subcommand, path, timeout) in
        [("lock", "/l", "0"), ("lock", "/l", "200ms"), ("elect", "/e", "0"), ("elect", "/e", "0.2")]
    {
        assert_fails(
            &mut context.build_command(&[subcommand, "--timeout", timeout, path, "--", "true"]),
            124,
            "timed out",
        )
        .await;
    }
    assert_fails(&mut context.build_command(&["lock", "/e", "--", "true"]), 125, "Curator leader latch").await;
    let waiter = context.spawn_zkr(&["lock", "/l", "--", "true"]);
    context.wait_for_queue_length("/l", 2).await;
    // If it were stopped, it would not handle `SIGINT`, and would block the queue.
    waiter.send_signal(Signal::SIGTSTP);
    waiter.send_signal(Signal::SIGINT);
    assert_eq!(waiter.wait_for_exit().await, Some(130));
    assert_eq!(context.cluster.ephemeral_count().await.unwrap(), 2);
}

#[tokio::test]
async fn lock_forwards_signals_and_kills_command_when_zkr_is_killed() {
    let context = TestContext::new().await;
    for (script, signal, expected_code) in [
        (BLOCKING_SCRIPT.to_owned(), Signal::SIGTERM, Some(143)),
        (format!("trap 'exit 9' USR1; {BLOCKING_SCRIPT}"), Signal::SIGUSR1, Some(9)),
        (BLOCKING_SCRIPT.to_owned(), Signal::SIGKILL, None),
    ] {
        let mut holder = context.spawn_zkr(&["lock", "/l", "--", "sh", "-c", &script]);
        holder.read_line().await;
        holder.send_signal(signal);
        assert_eq!(holder.wait_for_exit().await, expected_code);
    }
}

#[tokio::test]
async fn command_ignoring_sigterm_is_killed_before_successor_acquires() {
    let context = TestContext::new().await;
    for subcommand in ["lock", "elect"] {
        let proxy = context.cluster.proxy().unwrap();
        let path = format!("/{subcommand}");
        let script = "trap '' TERM; sleep 600 & echo $$; wait";
        let arguments = ["--session-timeout", "3s", subcommand, &path, "--", "sh", "-c", script];
        let mut holder = ZkrProcess::spawn(&mut build_command(&proxy.connect_string(), &arguments));
        let pid = holder.read_line().await;
        let mut successor = context.spawn_zkr(&[
            subcommand,
            &path,
            "--",
            "sh",
            "-c",
            &format!("kill -0 {pid} && echo overlap; echo next"),
        ]);
        context.wait_for_queue_length(&path, 2).await;
        proxy.stall(Direction::Both);
        assert_eq!(successor.read_line().await, "next");
        assert_eq!(holder.wait_for_exit().await, Some(123));
    }
}

#[tokio::test]
async fn semaphore_path_and_missing_path_are_not_treated_as_free_lock() {
    let context = TestContext::new().await;
    let _permit = context.zk.semaphore("/s", 1).unwrap().acquire().await.unwrap();
    assert_fails(&mut context.build_command(&["lock", "--mutex", "/s", "--", "true"]), 125, "Use a semaphore").await;
    assert_eq!(context.run_json(&["queue", "/s"]).await[0]["state"], "holds");
    let output = soon(context.build_command(&["queue", "/mistyped"]).output()).await.unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("no node at /mistyped"), "{output:?}");
}

#[tokio::test]
async fn queue_lists_all_contenders_in_order() {
    let context = TestContext::new().await;
    let mut watch = context.spawn_zkr(&["queue", "--watch", "--json", "/l"]);
    assert_eq!(watch.read_line().await, "[]");
    context.zk.create("/l/_c_x-__WRIT__").data("10.0.0.7\x1b[2J").sequential().with_parents().await.unwrap();
    let lock = context.zk.rw_lock("/l", Fairness::PhaseFair).unwrap().with_holder_data("web-1");
    let _waiters = tokio::spawn(async move { tokio::join!(lock.write(), lock.read()) });
    while watch.read_line().await.matches("\"state\":\"parked\"").count() != 1 {}
    context.wait_for_queue_length("/l", 3).await;

    let table = context.run_ok(&["queue", "/l"]).await;
    let strip_variable_columns = |line: &str| {
        let words = line.split_whitespace().filter(|word| word.trim_end_matches('s').parse::<u8>().is_err());
        let words: Vec<_> = words.collect();
        words[..words.len() - 2].join(" ")
    };
    assert_eq!(
        table.lines().map(strip_variable_columns).collect::<Vec<_>>(),
        [
            "STATE MODE POLICY AGE HOST",
            "holds write (Curator read-write lock) 10.0.0.7\\u{1b}[2J",
            "waits read phase-fair web-1",
            "parked write phase-fair web-1"
        ]
    );
    context.zk.create("/k/abc__rlock__").data("py").sequential().with_parents().await.unwrap();
    let kazoo = &context.run_json(&["queue", "/k"]).await[0];
    assert_eq!(
        [&kazoo["state"], &kazoo["mode"], &kazoo["kind"], &kazoo["data"]],
        ["holds", "read", "kazoo lock", "py"]
    );
}

#[tokio::test]
async fn lock_grants_by_priority_for_each_kind_of_lock() {
    let context = TestContext::new().await;
    for (path, kind) in [("/rw", &[][..]), ("/mutex", &["--mutex"]), ("/semaphore", &["--permits", "1"])] {
        let spawn = |priority| {
            let options = ["--policy", "priority-first", "--priority", priority, "--tenant", &format!("t{priority}")];
            let command = [path, "--", "sh", "-c", "echo holding; exec sleep 600"];
            context.spawn_zkr(&[&["lock"], kind, &options, &command].concat())
        };
        let mut holder = spawn("0");
        holder.read_line().await;
        let queue_path = if path == "/semaphore" { "/semaphore/locks" } else { path };
        let is_queued = async |policy| context.run_ok(&["queue", queue_path]).await.contains(policy);
        let _low = spawn("-1");
        eventually(async || is_queued("priority-first/-1").await).await;
        let mut high = spawn("7");
        eventually(async || is_queued("priority-first/7").await).await;
        assert!(context.zk.exists(format!("{queue_path}/tenants/t-1")).await.unwrap().is_some());
        holder.send_signal(Signal::SIGTERM);
        assert_eq!(high.read_line().await, "holding");
    }
}

#[tokio::test]
async fn preemptible_leader_stops_for_a_preferred_candidate() {
    let context = TestContext::new().await;
    let elect = ["elect", "--policy", "priority-first"];
    let command = ["--preemptible", "/leader", "--", "sh", "-c", "echo leading; exec sleep 600"];
    let mut fallback = context.spawn_zkr(&[&elect[..], &command].concat());
    fallback.read_line().await;
    let output =
        context.run_ok(&[&elect[..], &["--priority", "1", "/leader", "--", "echo", "preferred"]].concat()).await;
    assert_eq!(output, "preferred\n");
    assert_eq!(fallback.wait_for_exit().await, Some(128 + 15));
}

#[tokio::test]
async fn priority_is_rejected_under_a_policy_that_ignores_it() {
    let context = TestContext::new().await;
    let mut command = context.build_command(&["lock", "--policy", "fifo", "--priority", "1", "/lock", "--", "true"]);
    assert_fails(&mut command, 125, "--policy fifo ignores --priority").await;
}
