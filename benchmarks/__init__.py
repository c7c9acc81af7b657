"""Speed and memory beside the peers. Each area's module has `rows()`; `make bench` runs them."""
