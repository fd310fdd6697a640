# Two workers. "moving" is down, and changes worker; "orphan" is nobody's; "well" is no concern.
rule_files: [../../../deploy/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="shaper",instance="a"}', values: "1x60 0x9" }
      - { series: 'up{job="shaper",instance="b"}', values: "1x50 0x19" }
      - { series: 'shaper_route_state{job="shaper",instance="a",route="moving",state="outage"}', values: "1x3 0x60" }
      - { series: 'shaper_route_state{job="shaper",instance="b",route="moving",state="outage"}', values: "0x3 1x60" }
      - { series: 'shaper_route_state{job="shaper",instance="a",route="orphan",state="standby"}', values: "1x60" }
      - { series: 'shaper_route_state{job="shaper",instance="a",route="orphan",state="idle"}', values: "0x60" }
      - { series: 'shaper_route_state{job="shaper",instance="a",route="well",state="idle"}', values: "0x60" }
      - { series: 'shaper_route_state{job="shaper",instance="b",route="well",state="idle"}', values: "1x60" }
      - { series: 'shaper_backlog{job="shaper",instance="a",route="moving"}', values: "2000+100x60" }
      - { series: 'shaper_backlog{job="shaper",instance="b",route="well"}', values: "90000-100x60" }
      - { series: 'shaper_held_messages{job="shaper",instance="a",route="moving"}', values: "0x60" }
      - { series: 'shaper_held_messages{job="shaper",instance="b",route="well"}', values: "0x60" }
      - { series: 'shaper_lost_messages_total{job="shaper",instance="a",route="moving"}', values: "0x30 4x30" }
    promql_expr_test:
      - expr: count by (alertname, route) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="ShaperSinkOutage",route="moving"}', value: 1 }
          - { labels: '{alertname="ShaperRouteNotRunning",route="orphan"}', value: 1 }
      - expr: count by (alertname, route) (ALERTS{alertstate="firing",alertname=~".*Backlog.*|.*Lost"})
        eval_time: 42m
        exp_samples:
          - { labels: '{alertname="ShaperBacklogGrowing",route="moving"}', value: 1 }
          - { labels: '{alertname="ShaperMessagesLost",route="moving"}', value: 1 }
    alert_rule_test:
      - { alertname: ShaperDown, eval_time: 58m, exp_alerts: [] }
      - alertname: ShaperDown
        eval_time: 65m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No shaper worker can be scraped. }

  # On "hooks" one tenant has been down for days. "night" waits for its hours. On "broken" no key gets through,
  # and "slow" is behind.
  - interval: 1m
    input_series:
      - { series: 'up{job="shaper",instance="a"}', values: "1x60" }
      - { series: 'shaper_route_state{job="shaper",instance="a",route="hooks",state="keys_held"}', values: "1x60" }
      - { series: 'shaper_lines_in_state{job="shaper",instance="a",route="hooks",state="outage"}', values: "1x60" }
      - { series: 'shaper_backlog{job="shaper",instance="a",route="hooks"}', values: "90000+50x60" }
      - { series: 'shaper_held_messages{job="shaper",instance="a",route="hooks"}', values: "89990+50x60" }
      - { series: 'shaper_oldest_wait_seconds{job="shaper",instance="a",route="hooks"}', values: "300000+60x60" }
      - { series: 'shaper_oldest_unheld_wait_seconds{job="shaper",instance="a",route="hooks"}', values: "1x60" }
      - { series: 'shaper_received_messages_total{job="shaper",instance="a",route="hooks"}', values: "0+50x60" }
      - { series: 'shaper_messages_total{job="shaper",instance="a",route="hooks",outcome="delivered"}', values: "0x60" }
      - { series: 'shaper_route_state{job="shaper",instance="a",route="night",state="scheduled"}', values: "1x60" }
      - { series: 'shaper_backlog{job="shaper",instance="a",route="night"}', values: "5000+50x60" }
      - { series: 'shaper_held_messages{job="shaper",instance="a",route="night"}', values: "5000+50x60" }
      - { series: 'shaper_lines_in_state{job="shaper",instance="a",route="broken",state="no_entry"}', values: "40x60" }
      - { series: 'shaper_received_messages_total{job="shaper",instance="a",route="broken"}', values: "0+50x60" }
      - { series: 'shaper_messages_total{job="shaper",instance="a",route="broken",outcome="delivered"}', values: "7x60" }
      - { series: 'shaper_oldest_unheld_wait_seconds{job="shaper",instance="a",route="slow"}', values: "600+60x60" }
    promql_expr_test:
      - expr: count by (alertname, route) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples:
          - { labels: '{alertname="ShaperKeysDown",route="broken"}', value: 1 }
          - { labels: '{alertname="ShaperLongWait",route="slow"}', value: 1 }
