//! Compiles these recipes outside the library, which shows that they need only its public API.

#![expect(dead_code, unused_imports, reason = "compiling them is the test")]

use zk_recipes::*;

// Utilities that use no private item of the library.
#[path = "../src/json.rs"]
mod json;
#[path = "../src/task.rs"]
mod task;
#[path = "../src/time.rs"]
mod time;

#[path = "../src/recipes"]
mod recipes {
    mod barrier;
    mod batcher;
    mod counter;
    mod discovery;
    mod double_barrier;
    mod group;
    mod listing;
    mod multi_lock;
    mod sequence;
    mod update;
}
