"""The model tools, each written once against an adapter. Flax is imported on first use."""
