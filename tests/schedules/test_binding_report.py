"""What the binding report says of the horizon that schedules span."""

import numpy as np

import substrax_eqx as sx
from tests.schedules.probes import Probe


def test_the_report_counts_the_rows_that_fill_no_batch():
    run = sx.setup(Probe(), sx.ArrayLoader(np.zeros(11), batch_size=4))
    assert "4 epochs of 2 batches, each leaving out 3 rows" in sx.binding_report(run)
