"""The workloads of tests/traces/held-out. They are a fair test only while no constant is chosen by them."""

WORKLOADS = ()
