"""`gpuq web`: a read-only dashboard, and metrics for Prometheus."""
