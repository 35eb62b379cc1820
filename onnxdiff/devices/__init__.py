"""What depends on where and how a model runs: settings, results that change between runs, and GPU kernels."""
