"""Judge what depends on the device: settings, results that vary between runs, and GPU kernels."""
