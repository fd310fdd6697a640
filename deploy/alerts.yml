# Prometheus alert rules for shaper. docs/operating.md says what to do for each.
# They expect the workers to be scraped under job="shaper". Fit the thresholds to your traffic.
groups:
  - name: shaper
    rules:
      - alert: ShaperDown
        expr: absent(up{job="shaper"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No shaper worker can be scraped.

      - alert: ShaperNotReady
        expr: shaper_ready == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Worker {{ $labels.instance }} is not ready; its /readyz says why."

      - alert: ShaperConfigInvalid
        expr: shaper_config_valid == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Worker {{ $labels.instance }} refused its file, and would not start from it."

      # Rules about a route leave the instance out, so that they hold while it moves between workers.
      - alert: ShaperRouteNotRunning
        expr: max by (job, route) (shaper_route_state{state!~"standby|starting"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No worker runs route {{ $labels.route }}."

      - alert: ShaperRouteBlocked
        expr: max by (job, route) (shaper_route_state{state="blocked"}) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "NATS, or a full store, holds route {{ $labels.route }} back."

      - alert: ShaperSinkOutage
        expr: max by (job, route) (shaper_route_state{state="outage"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The sink of route {{ $labels.route }} is down, and its messages wait."

      - alert: ShaperRouteLeftPaused
        expr: max by (job, route) (shaper_route_state{state="paused"}) == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Route {{ $labels.route }} has been paused for an hour."

      # A few tenants that are down fire no alert, and nor do messages that wait for their time or their hours.
      - alert: ShaperKeysDown
        expr: |
          sum by (job, route) (shaper_lines_in_state{state=~"outage|no_entry"}) >= 10
          and sum by (job, route) (increase(shaper_messages_total{outcome="delivered"}[15m])) == 0
          and sum by (job, route) (increase(shaper_received_messages_total[15m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanize }} keys of route {{ $labels.route }} are down or have no entry, and nothing is delivered."

      - alert: ShaperLongWait
        expr: max by (job, route) (shaper_oldest_unheld_wait_seconds) > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A message of route {{ $labels.route }} has waited {{ $value | humanizeDuration }}."

      - alert: ShaperBacklogGrowing
        expr: |
          max by (job, route) (shaper_backlog - shaper_held_messages) > 1000
          and max by (job, route) (shaper_backlog - shaper_held_messages)
            > max by (job, route) (shaper_backlog offset 10m - shaper_held_messages offset 10m)
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The backlog of route {{ $labels.route }} has grown for half an hour, to {{ $value | humanize }}."

      - alert: ShaperDeadLetters
        expr: max by (job, route) (shaper_dead_letters) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Route {{ $labels.route }} has {{ $value | humanize }} dead letters."

      - alert: ShaperMessagesLost
        expr: sum by (job, route) (increase(shaper_lost_messages_total[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "Messages of route {{ $labels.route }} were removed before they could be sent."
