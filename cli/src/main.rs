//! `zkr`: ZooKeeper locks, elections and nodes from the shell.

mod acl;
mod args;
mod child;
mod connection;
mod contenders;
mod counter;
mod credentials;
mod exec;
mod exit;
mod export;
mod import;
mod jobs;
mod lock_list;
mod locks;
mod output;
mod progress;
mod queue;
mod read;
mod server;
mod services;
mod shards;
mod signals;
mod status;
mod text;
mod walk;
mod write;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use args::{Cli, Command};
use connection::Connection;
use output::Output;

// The subcommand runs on the main thread and the session on a worker thread, so that a blocked terminal cannot expire
// the session.
#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return exit::report_usage_error(&error),
    };
    let spawns_child = matches!(cli.command, Command::Lock(_) | Command::Elect(_));
    match run_cli(cli, spawns_child).await {
        Ok(exit_code) => exit_code,
        Err(error) => exit::report_error(&error, spawns_child),
    }
}

async fn run_cli(cli: Cli, reports_close_error: bool) -> Result<ExitCode> {
    let mut output = Output::new(cli.json);
    let mut connection = Connection::new(cli.connection);
    let result = run_command(cli.command, &mut connection, &mut output).await;
    if let Err(error) = connection.close().await
        && reports_close_error
    {
        output::print_diagnostic(error);
    }
    let flush_result = output.flush();
    let exit_code = result?;
    flush_result?;
    Ok(exit_code)
}

async fn run_command(command: Command, connection: &mut Connection, output: &mut Output) -> Result<ExitCode> {
    match command {
        Command::Lock(args) => return exec::run_with_lock(connection, args).await,
        Command::Elect(args) => return exec::run_as_leader(connection, args).await,
        Command::Queue(args) => queue::show_queue(connection, args, output).await?,
        Command::Locks(args) => lock_list::list_locks(connection, args, output).await?,
        Command::Revoke(args) => locks::revoke_lock(connection, args, output).await?,
        Command::Break(args) => locks::break_lock(connection, args, output).await?,
        Command::Shards(command) => shards::run_shards(connection, command, output).await?,
        Command::Jobs(command) => jobs::run_jobs(connection, command, output).await?,
        Command::Counter(args) => counter::run_counter(connection, args, output).await?,
        Command::Services(args) => services::list_services(connection, args, output).await?,
        Command::Status => status::show_status(&connection.args, output).await?,
        Command::Getacl(args) => acl::get_acl(connection, args, output).await?,
        Command::Setacl(args) => acl::set_acl(connection, args).await?,
        Command::Export { path } => export::export_subtree(connection, path, output).await?,
        Command::Import(args) => import::import_file(connection, args, output).await?,
        Command::Ls(args) => read::list_children(connection, args, output).await?,
        Command::Get(args) => read::get_data(connection, args, output).await?,
        Command::Stat { path } => read::show_stat(connection, path, output).await?,
        Command::Create(args) => write::create_node(connection, args, output).await?,
        Command::Set(args) => write::set_data(connection, args, output).await?,
        Command::Delete(args) => write::delete_node(connection, args).await?,
        Command::Deleteall(args) => write::delete_subtree(connection, args, output).await?,
        Command::Server(args) => server::run_server(args, output).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "zkr", &mut script);
            output.write_bytes(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
