# For `promtool test rules`: each alert fires on a sick run, and none on the three sound ones.
rule_files: [../../deploy/prometheus-alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="traind",instance="gone"}', values: 1x5 0x180}
      - {series: 'traind_step{job="traind",instance="gone"}', values: 0+1x5}
      - {series: 'traind_step{job="traind",instance="sick"}', values: 7x180}
      - {series: 'traind_restarts_total{job="traind",instance="sick"}', values: 0+1x180}
      - {series: 'traind_last_error{job="traind",instance="sick",kind="storage"}', values: 1x180}
      - {series: 'traind_checkpoint_timestamp_seconds{job="traind",instance="sick"}', values: 0x180}
      - {series: 'traind_checkpoint_step{job="traind",instance="sick"}', values: 1x180}
      - {series: 'traind_skipped_batches{job="traind",instance="sick"}', values: 0+1x180}
      - {series: 'traind_spent_seconds_total{job="traind",instance="sick",activity="useful"}', values: 0+30x180}
      - {series: 'traind_spent_seconds_total{job="traind",instance="sick",activity="paused"}', values: 0x180}

      - {series: 'up{job="traind",instance="finished"}', values: 1x5 0x180}
      - {series: 'traind_step{job="traind",instance="finished"}', values: 0+199x5}
      - {series: 'traind_eta_seconds{job="traind",instance="finished"}', values: 302-60x5}
      - {series: 'traind_step{job="traind",instance="paused"}', values: 7x180}
      - {series: 'traind_state{job="traind",instance="paused",state="paused"}', values: 1x180}
      - {series: 'traind_checkpoint_timestamp_seconds{job="traind",instance="paused"}', values: 0x180}
      - {series: 'traind_checkpoint_step{job="traind",instance="paused"}', values: 7x180}
      - {series: 'traind_spent_seconds_total{job="traind",instance="paused",activity="useful"}', values: 0x180}
      - {series: 'traind_spent_seconds_total{job="traind",instance="paused",activity="paused"}', values: 0+60x180}
      - {series: 'traind_step{job="traind",instance="training"}', values: 0+9x180}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 170m
        exp_samples:
          - {labels: '{instance="gone"}', value: 1}
          - {labels: '{instance="sick"}', value: 6}
