"""Runs an unedited script, and watches each of its Python processes.

    supervisor.py   in the command's process: starts the script, and gathers what it reports
    startup/        a `sitecustomize` on PYTHONPATH, so that each Python process runs member.py
    member.py       joins the run, and starts watcher.py as soon as the process imports torch
    watcher.py      enters `diagnose`, and sends each hazard to the supervisor at once
    history.py      the losses and gradients by which `--write` compares two runs

The report lives outside the script's processes, so no way of ending them can lose it.
"""
