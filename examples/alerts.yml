# Prometheus rules for the metrics of messenger.metrics.
groups:
  - name: messenger
    rules:
      - alert: MessengerFellBackToTcp
        # Those three reasons mean that TCP was asked for. `for` outlasts probing and brief faults.
        expr: >-
          sum by (instance, messenger, peer)
          (messenger_tcp_fallback{reason!~"rdma_off|loopback|drained"}) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.messenger }} fell back to TCP with {{ $labels.peer }}"
          description: >-
            Run `messenger status {{ $labels.messenger }}` on {{ $labels.instance }}
            for the reason and its cure.
