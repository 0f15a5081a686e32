//! `counter`: reading and updating a counter.

use anyhow::{Context, Result, bail};
use serde_json::json;
use zk_recipes::{Counter, CounterValue, Error, Framework};

use crate::args::{CounterArgs, CounterFormat};
use crate::connection::Connection;
use crate::output::Output;

pub async fn run_counter(connection: &mut Connection, args: CounterArgs, output: &mut Output) -> Result<()> {
    let zk = connection.open().await?;
    let data = match zk.get(&args.path).await {
        Err(Error::NoNode { .. }) => Vec::new(),
        result => result?.data,
    };
    let format = match args.format {
        Some(format) => format,
        None => identify_format(&data, &args)?,
    };
    let value = match format {
        CounterFormat::I32 => update_binary_counter(zk.atomic_i32(&args.path)?, &args).await?,
        CounterFormat::I64 => update_binary_counter(zk.atomic_i64(&args.path)?, &args).await?,
        CounterFormat::Text => update_text_counter(&zk, &data, &args).await?,
    };
    output.write_record(&value.to_string(), || json!({"path": args.path.as_str(), "value": value}))
}

/// Returns the binary format in which `data` is a number. Fails if it could be text too.
fn identify_format(data: &[u8], args: &CounterArgs) -> Result<CounterFormat> {
    let path = &args.path;
    let binary = match (data.try_into(), data.try_into()) {
        (Ok(bytes), _) => Some((CounterFormat::I32, "i32", i64::from(i32::from_be_bytes(bytes)))),
        (_, Ok(bytes)) => Some((CounterFormat::I64, "i64", i64::from_be_bytes(bytes))),
        _ => None,
    };
    let is_text = |text: &&str| text.chars().all(|character| !character.is_control() || character.is_whitespace());
    match (str::from_utf8(data).ok().filter(is_text), binary) {
        (Some(text), Some((_, name, number))) => {
            bail!(
                "{path} is valid as the text {text:?} and as the {name} {number}; pass --format text or --format {name}"
            )
        }
        (Some(text), None) if text.trim().parse::<i64>().is_ok() => {
            bail!("{path} contains the text {text:?}, not a binary number; pass --format text")
        }
        _ if args.i32 => Ok(CounterFormat::I32),
        (_, binary) => Ok(binary.map_or(CounterFormat::I64, |(format, ..)| format)),
    }
}

async fn update_binary_counter<T: CounterValue>(counter: Counter<T>, args: &CounterArgs) -> Result<i64> {
    let convert_number =
        |number: i64| T::try_from(number).ok().with_context(|| format!("{number} does not fit in 32 bits"));
    Ok(match (args.add, args.set) {
        (Some(delta), _) => counter.add(convert_number(delta)?).await?.into(),
        (_, Some(value)) => {
            // Fails for a node that is not a counter, which `zkr set` can still overwrite.
            counter.get().await?;
            counter.set(convert_number(value)?).await?;
            value
        }
        _ => counter.get().await?.into(),
    })
}

async fn update_text_counter(zk: &Framework, data: &[u8], args: &CounterArgs) -> Result<i64, Error> {
    let path = &args.path;
    let parse_value = |data: &[u8]| {
        let text = String::from_utf8_lossy(data);
        let number = if data.is_empty() { Ok(0) } else { text.trim().parse::<i64>() };
        number.map_err(|error| Error::Malformed {
            path: path.clone(),
            reason: format!("expected a decimal number: {error}"),
        })
    };
    if args.add.is_none() && args.set.is_none() {
        return parse_value(data);
    }
    let update = zk.update(path, |old_data| {
        let old_value = parse_value(old_data.unwrap_or_default())?;
        let new_value = args.set.or_else(|| old_value.checked_add(args.add?));
        let new_value = new_value.ok_or_else(|| Error::Overflow { path: path.clone() })?;
        Ok(new_value.to_string())
    });
    parse_value(update.await?.as_bytes())
}
