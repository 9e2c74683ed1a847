apiVersion: 1

datasources:
  - name: Prometheus for Tandem
    uid: tandem-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 5s  # the scrape interval, from which Grafana chooses the window of a rate
