"""Nodes and jobs, for a person."""

import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from rich.table import Column, Table

from repairgym.cluster.plan import SANDBOX
from repairgym.jobs.console import output


def show_nodes(nodes: Sequence[Any]) -> None:
    table = Table("Node", "State", "CPUs", "GPUs", "Sandbox cores")
    for node in sorted(nodes, key=lambda node: (not node.is_head_node, node.node_ip)):
        amounts = (f"{node.resources_total.get(name, 0):g}" for name in ("CPU", "GPU", SANDBOX))
        table.add_row(node.node_ip + " (head)" * node.is_head_node, node.state.lower(), *amounts)
    output.print(table)


def show_jobs(jobs: Sequence[Any], if_none: str) -> None:
    table = Table(Column("Job", no_wrap=True), "Status", "Started", "Time")
    for job in jobs:
        began = job.start_time // 1000
        taken = timedelta(seconds=int(job.end_time / 1000 if job.end_time else time.time()) - began)
        table.add_row(job.submission_id, status_of(job), f"{datetime.fromtimestamp(began):%Y-%m-%d %H:%M}", str(taken))
    output.print(table if jobs else if_none)


def status_of(job: Any) -> str:
    return str(job.status.value).lower()
