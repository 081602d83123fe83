"""Groups across daemons, of which this process is every rank."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gradbus


def on_every(things, function):
    with ThreadPoolExecutor(len(things)) as pool:
        return list(pool.map(function, things))


def join_on(nodes, **options):
    """This process is every rank."""
    clients = [gradbus.Client(node.socket) for node in nodes]
    ticket = clients[0].ticket()
    with ThreadPoolExecutor(len(nodes)) as pool:
        joining = [
            pool.submit(client.join, ticket, rank, len(nodes), **options)
            for rank, client in enumerate(clients)
        ]
        return [group.result() for group in joining]


def sum_of_ranks(groups, count=3):
    data = [np.full(count, group.rank, "float32") for group in groups]
    for fence in [group.all_reduce(own) for group, own in zip(groups, data, strict=True)]:
        fence.wait()
    return set(np.concatenate(data))
