# GSSAPI needs system libraries, so only `lint` builds it.
FEATURES := zk-recipes/gzip,zk-recipes/json,zk-recipes/metrics,zk-recipes/proptest,zk-recipes/sasl-digest-md5,zk-recipes/serde,zk-recipes/tls,zk-recipes/tower
DEBUG_DIRECTORY := $(or $(CARGO_TARGET_DIR),target)/debug
EXAMPLES := $(patsubst %.rs,$(DEBUG_DIRECTORY)/%,$(wildcard examples/*.rs))
NOW := $(shell date +%s)
SEED ?= $(NOW)

.PHONY: demo unit test compatibility lint proptest chaos bench packages

demo:
	@scripts/setup demo
	cargo run --locked -p zk-recipes-demo

# The tests of the checker itself. They are slow, and more schedules or another seed would add little.
CHECKER_TESTS := exhaustive_search_ sample_policies::

# Needs no Java. It skips those tests, the only unit test that starts a server, and the searches that expect a
# counterexample, which UNIT_CASES schedules may not find. `test` runs them all.
UNIT_CASES ?= 200
UNIT_SKIPS := $(CHECKER_TESTS) session::connect::tests:: check_detects_ ordering::preferring_policies_ each_invariant_
unit:
	PROPTEST_CASES=$(UNIT_CASES) cargo test --locked --workspace --features $(FEATURES) --lib -- \
		$(addprefix --skip ,$(UNIT_SKIPS))

# Parts of the names of tests to leave out.
TEST_SKIPS ?=
test:
	@scripts/setup test
	cargo test --locked --workspace --features $(FEATURES) -- $(addprefix --skip ,$(TEST_SKIPS))
	@echo "The engine's property tests again, with the fresh seed $(SEED)"
	PROPTEST_CASES=300 PROPTEST_RNG_SEED=$(SEED) cargo test --locked --workspace --features $(FEATURES) \
		--lib check:: -- $(addprefix --skip ,$(UNIT_SKIPS))
	@echo "The demo and the examples"
	cargo build --locked --workspace --features $(FEATURES) --examples --bin zk-recipes-demo
	echo $(DEBUG_DIRECTORY)/zk-recipes-demo $(EXAMPLES) | xargs -n 1 -P 3 env >/dev/null

compatibility:
	@scripts/setup test
	scripts/build-released
	cargo build --locked --workspace --features $(FEATURES) --bin zkr --test compatibility
	ZKR=$(DEBUG_DIRECTORY)/zkr cargo test --locked --workspace --features $(FEATURES) --test compatibility

lint:
	@scripts/setup ci
	cargo fmt --all --check
	cargo clippy --locked -p zk-recipes --no-default-features -- -D warnings
	cargo clippy --locked --workspace --all-targets --test compatibility --all-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --all-features --no-deps

CASES ?= 500000
proptest:
	PROPTEST_CASES=$(CASES) PROPTEST_RNG_SEED=$(SEED) cargo test --locked --release -p zk-recipes-engine --lib -- \
		$(addprefix --skip ,$(CHECKER_TESTS))

FAULTS ?= 500
GRANTS ?= 100000
chaos:
	@scripts/setup demo
	CHAOS_FAULTS=$(FAULTS) CHAOS_GRANTS=$(GRANTS) cargo test --locked --release --features json --test chaos -- --nocapture

bench:
	@scripts/setup test
	cargo bench --locked -p zk-recipes-bench --bench compare -- $(ARGS)

packages:
	@scripts/setup demo
	scripts/check-packages
