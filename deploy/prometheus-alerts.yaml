# Alerts for a job that is scraped under the name `traind`.
groups:
  - name: traind
    rules:
      - alert: TraindDown
        expr: up{job="traind"} == 0 unless on (job, instance) last_over_time(traind_eta_seconds[7d]) < 120
        for: 10m
        annotations:
          summary: No daemon answers, and the run was not about to finish.
      - alert: TraindStalled
        expr: changes(traind_step[15m]) == 0 unless on (job, instance) traind_state{state="paused"} == 1
        for: 15m
        annotations:
          summary: The run is not paused, and takes no steps.
      - alert: TraindRestarting
        expr: increase(traind_restarts_total[30m]) > 3
        annotations:
          summary: The ranks keep restarting. The status has the last error.
      - alert: TraindStorageFailing
        expr: traind_last_error{kind=~"checkpoint|storage"} == 1
        for: 5m
        annotations:
          summary: Checkpoints cannot be written.
      - alert: TraindCheckpointOld
        expr: time() - traind_checkpoint_timestamp_seconds > 3600 and traind_step > traind_checkpoint_step
        for: 15m
        annotations:
          summary: The newest checkpoint is over an hour old.
      - alert: TraindDiverging
        expr: delta(traind_skipped_batches[15m]) > 10
        annotations:
          summary: Batches are being skipped, since their loss or gradient is not finite.
      - alert: TraindGoodputLow
        expr: rate(traind_spent_seconds_total{activity="useful"}[1h]) + ignoring (activity) rate(traind_spent_seconds_total{activity="paused"}[1h]) < 0.8
        for: 1h
        annotations:
          summary: Over a fifth of the time goes into waiting, recovering and replaying.
