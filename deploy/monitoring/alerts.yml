# Prometheus alert rules for membrokerd. docs/monitoring.md says what to do about each.
# MembrokerDown expects the scrape job to be named "membroker".
groups:
  - name: membroker
    rules:
      - alert: MembrokerDown
        expr: up{job="membroker"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The daemon on {{ $labels.instance }} does not answer, so no new memory is granted.

      - alert: MembrokerRestarting
        expr: changes(membroker_start_time_seconds[15m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: The daemon on {{ $labels.instance }} has restarted {{ $value }} times in 15 minutes.

      - alert: MembrokerDeviceUnhealthy
        expr: membroker_device_healthy == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Device {{ $labels.device }} on {{ $labels.instance }} grants no memory.

      - alert: MembrokerDeadlock
        expr: sum without (source, reason) (increase(membroker_refusals_total{reason="deadlock"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: A request on device {{ $labels.device }} on {{ $labels.instance }} was refused to end a deadlock.

      - alert: MembrokerRefusing
        expr: sum without (source, reason) (increase(membroker_refusals_total{source="physical"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Device {{ $labels.device }} on {{ $labels.instance }} keeps refusing requests that no cap forbids.

      - alert: MembrokerLongWait
        expr: membroker_longest_wait_seconds > 120
        labels:
          severity: warning
        annotations:
          summary: A request has waited {{ $value | humanizeDuration }} for device {{ $labels.device }} on {{ $labels.instance }}.

      - alert: MembrokerDomainAtCap
        expr: >-
          membroker_domain_held_bytes >= 0.9 * membroker_domain_max_bytes
          and (membroker_domain_waiters > 0 or increase(membroker_domain_refusals_total[5m]) > 0)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Domain {{ $labels.domain }} is held back by its cap on device {{ $labels.device }} on {{ $labels.instance }}.

      # The CUDA contexts of the broker's own clients are unmanaged too, so each is allowed 640 MiB.
      - alert: MembrokerUnmanagedMemory
        expr: >-
          (membroker_device_bytes{state="unmanaged"} - ignoring (state) membroker_clients * 640 * 2^20)
          / membroker_device_size_bytes > 0.25
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $value | humanizePercentage }} of device {{ $labels.device }} on {{ $labels.instance }} is used outside the broker, beyond the contexts of its clients.'

      - alert: MembrokerSlowGrants
        expr: histogram_quantile(0.9, rate(membroker_grant_seconds_bucket[5m])) > 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The driver is slow to allocate on device {{ $labels.device }} on {{ $labels.instance }}.

      - alert: MembrokerEventsLost
        expr: increase(membroker_events_lost_total[10m]) > 0
        labels:
          severity: info
        annotations:
          summary: A follower of the {{ $labels.ring }} ring on {{ $labels.instance }} has lost records.
