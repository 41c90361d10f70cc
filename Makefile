# Written for GNU make 3.81, which macOS has.

.PHONY: build cli test bench soak floor

build:
	tools/build-module

cli:
	cargo build --locked --release --bin tidegate
	mkdir -p dist
	cp "$(or $(CARGO_TARGET_DIR),target)/release/tidegate" dist/tidegate.new
	mv dist/tidegate.new dist/tidegate

test:
	tools/run-tests

floor:
	tools/build-module floor

bench: build floor cli
	cargo bench --locked --bench compare -- $(ARGS)

soak: build floor cli
	cargo bench --locked --bench soak -- $(ARGS)
