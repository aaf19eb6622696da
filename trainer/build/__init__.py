"""Turns a config into a `Job`, and gives that its first weights or its saved state.

Start at `resume.start_job`. Only this folder reads `_target_`, and the loop never imports it.
"""
