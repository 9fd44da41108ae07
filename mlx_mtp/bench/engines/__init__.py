"""The engines that are compared. Each is an HTTP server that reports llama.cpp's `timings`."""
