global:
  scrape_interval: 15s
scrape_configs:
  - job_name: steadyserve
    dns_sd_configs:
      - { names: [tokenizer], type: A, port: 8000 }
