"""The GPU kit; docs/guides/gpus.md says how to use it. `plan` lists the steps, and `runner` runs them."""
