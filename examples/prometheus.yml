# Scrapes `gpuq web` on the same machine. Try it with: prometheus --config.file=examples/prometheus.yml
# From another machine, start it as `gpuq web --listen 0.0.0.0` and give this machine's name as the target.
scrape_configs:
  - job_name: gpuq
    scrape_interval: 15s
    static_configs:
      - targets: ["localhost:8642"]
