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
      - alert: MessengerCallsAreFailing
        # A handler's own codes, such as not_found, are answers and not faults.
        expr: >-
          sum by (instance, messenger, method)
          (rate(messenger_rpc_client_errors_total{code=~"unknown|unavailable|deadline_exceeded"}[5m]))
          / sum by (instance, messenger, method)
          (rate(messenger_rpc_client_calls_total[5m])) > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the calls of {{ $labels.method }}
            from {{ $labels.messenger }} fail
          description: >-
            See the codes in messenger_rpc_client_errors_total, and run `messenger status`
            on its servers for the calls that are running.
      - alert: MessengerCertificateNeedsCare
        # "Expiring" is the last fifth of a lifetime, or 30 days, so a timely renewal never fires it.
        expr: sum by (instance, messenger, reason) (messenger_certificate_problems) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.messenger }} has {{ $labels.reason }}"
          description: >-
            Its log on {{ $labels.instance }} names the certificate or list, and the cure.
      - alert: MessengerFileIsBad
        expr: sum by (instance, messenger, file) (messenger_bad_file) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.messenger }} cannot use its new {{ $labels.file }}"
          description: >-
            It goes on with what the file held before, but might not start again.
            Its log on {{ $labels.instance }} says what is wrong.
