"""Every private torch API and difference between versions, but for those in `parallel/`."""
