"""Tables as tests like to see them."""

import json

import numpy as np

from latency_tables.network.blocks import make_network
from latency_tables.spaces.layout import lay_out
from latency_tables.tables.block_rows import BlockRows
from latency_tables.tables.block_table import Table
from latency_tables.tables.file import table_bytes
from latency_tables.tables.heading import Heading, Source
from tests.support import simulated


def exact_table(space, **heading):
    """Returns a table that holds the simulated device's true cost of every block."""
    layout = lay_out(space)
    row_ms = np.array([simulated.true_ms(make_network([recipe])) for recipe in layout.recipes])
    return Table.new(Heading(source=Source(kind="test"), **heading), BlockRows.of(layout, row_ms))


def document_of(table):
    """Returns a fresh copy of what the table's file holds."""
    return json.loads(table_bytes(table))


def results_of(table, archs):
    """Returns the table's prices as the command and the server print them."""
    return [prediction.result() for prediction in table.predict_archs(archs)]
