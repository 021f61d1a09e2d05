"""The `lidar-seg` command. A command's module is imported only when it runs, so that --help loads no torch."""
