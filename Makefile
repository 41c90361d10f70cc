# Written for GNU make 3.81, which macOS has.

# The demos' settings, as in `make envoy-up POLICY=mine.yaml PORT=8080 UPSTREAM=127.0.0.1:3000`.
PORT = 10000
ADMIN_PORT = 9901
FLEET_PORTS = 10001,10002
FLEET_ADMIN_PORTS = 9902,9903
REDIS_PORT = 16379
UPSTREAM =

TARGET_DIR = $(or $(CARGO_TARGET_DIR),target)
DEMOS = $(TARGET_DIR)/demo
# The demos only read and write configuration, so they use the quicker debug build.
TOOL = $(TARGET_DIR)/debug/tidegate
DEMO_FLAGS = --module dist/tidegate.wasm --envoy "$$envoy" $(if $(UPSTREAM),--upstream "$(UPSTREAM)")

.PHONY: build cli tool test test-quick floor bench soak dist envoy-up envoy-down fleet-up fleet-down

build:
	tools/build-module

cli: build
	cargo build --locked --release --package tidegate-cli
	mkdir -p dist
	cp "$(TARGET_DIR)/release/tidegate" dist/tidegate.new
	mv dist/tidegate.new dist/tidegate

tool: build
	cargo build --locked --package tidegate-cli

test:
	tools/run-tests

# Everything that needs no Envoy.
test-quick:
	tools/run-tests --quick

floor:
	tools/build-module floor

bench: build floor cli
	cargo bench --locked --bench compare -- $(ARGS)

soak: build floor cli
	cargo bench --locked --bench soak -- $(ARGS)

dist: build cli
	cargo run --quiet --locked --package tidegate-tools --example package -- dist/tidegate.wasm dist/tidegate dist

envoy-up: tool
	@envoy=$$(tools/get-envoy) && "$(TOOL)" demo --folder "$(DEMOS)/envoy" up "$${POLICY:-envoy/policy.json}" \
		$(DEMO_FLAGS) --ports $(PORT) --admin-ports $(ADMIN_PORT)
	@[ -n "$$POLICY" ] || echo "See /fixed admit twice what /sliding does around a window's end: tools/boundary-burst $(PORT)"
	@echo "Stop it with: make envoy-down"

fleet-up: tool
	@envoy=$$(tools/get-envoy) && redis=$$(tools/get-redis) && \
		"$(TOOL)" demo --folder "$(DEMOS)/fleet" up "$${POLICY:-envoy/fleet-policy.json}" $(DEMO_FLAGS) \
		--ports $(FLEET_PORTS) --admin-ports $(FLEET_ADMIN_PORTS) --redis-server "$$redis" --redis-port $(REDIS_PORT)
	@echo "Stop it with: make fleet-down"

# These build nothing, so that they work while the source does not.
envoy-down fleet-down:
	@if [ -d "$(DEMOS)/$(@:-down=)" ]; then "$(TOOL)" demo --folder "$(DEMOS)/$(@:-down=)" down; \
		else echo "The demo is not running."; fi
