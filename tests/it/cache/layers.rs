//! Merging JSON layers, fed through a channel.

use serde::Deserialize;
use zk_recipes::{DecodeError, Snapshot, Watch};

const DEFAULTS: &str = r#"{"threads": 4, "database": {"host": "db", "port": 5432}, "tags": ["a", "b"]}"#;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    threads: u32,
    database: Database,
    tags: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Database {
    host: String,
    port: u16,
}

fn build_layers(tenant: &str, host: &str) -> Vec<Snapshot> {
    let layers = [("/defaults", DEFAULTS), ("/tenant", tenant), ("/host", host)];
    layers.map(|(path, json)| Snapshot::present(path, json).unwrap()).into()
}

fn merge_layers(layers: Vec<Snapshot>) -> Result<Config, DecodeError> {
    Watch::channel(layers).1.merge_json().get()
}

#[test]
fn later_layers_merge_objects_replace_arrays_and_remove_nulls() {
    let config = merge_layers(build_layers(r#"{"database": {"port": 1}, "tags": ["c"]}"#, r#"{"threads": 16}"#));
    let database = Database { host: "db".into(), port: 1 };
    assert_eq!(config, Ok(Config { threads: 16, database, tags: Some(vec!["c".into()]) }));
    assert_eq!(merge_layers(build_layers("{}", r#"{"tags": null}"#)).unwrap().tags, None);
}

#[test]
fn absent_and_blank_layers_and_byte_order_marks_are_ignored() {
    let expected = merge_layers(build_layers("{}", "{}")).unwrap();
    for text in ["", " \r\n", "\u{feff}", "\u{feff}{}\r\n"] {
        let mut layers = build_layers(text, text);
        layers.push(Snapshot::absent("/absent").unwrap());
        assert_eq!(merge_layers(layers).unwrap(), expected, "{text:?}");
    }
}

#[test]
fn errors_name_the_node_and_the_field() {
    for (tenant, host, expected_start) in [
        (r#"{"threads": "sixteen"}"#, r#"{"tags": []}"#, "/tenant: field `threads`: invalid type: string"),
        (r#"{"database": {"port": -1}}"#, r#"{"database": {"host": "x"}}"#, "/tenant: field `database.port`: invalid"),
        (r#"{"threads": "x"}"#, r#"{"threads": "y"}"#, "/host: field `threads`: invalid type: string \"y\""),
        (r#"{"tags": ["a", 2]}"#, "{}", "/tenant: field `tags[1]`: invalid type"),
        (r#"{"thraeds": 2}"#, "{}", "/tenant: field `thraeds`: unknown field"),
        (r#"{"threads": "#, "{}", "/tenant: EOF while parsing a value at line 1"),
        ("{}", "16", "/host: invalid type: integer"),
        (
            r#"{"database": {"port": null}}"#,
            "{}",
            "/tenant: field `database`: missing field `port` (merged from /defaults, /tenant)",
        ),
    ] {
        let message = merge_layers(build_layers(tenant, host)).unwrap_err().to_string();
        assert!(message.starts_with(&format!("cannot decode the data of {expected_start}")), "{message}");
    }
    let message = merge_layers(vec![Snapshot::absent("/defaults").unwrap()]).unwrap_err().to_string();
    assert!(message.ends_with("/defaults: missing field `threads`, and no layer has data"), "{message}");

    let mut layers = build_layers("{}", "{}");
    layers[1] = Snapshot::unreadable("/tenant").unwrap();
    assert!(matches!(merge_layers(layers), Err(DecodeError::Unreadable(path)) if path == "/tenant"));
}
