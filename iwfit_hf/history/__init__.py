"""The loss history: running statistics of each training row's loss.

A *visit* is one occasion on which a row is trained on. `callback.py` starts the history and records each optimizer
step. `table.py` keeps the statistics on the training device, `history.py` shows them to users, and `storage.py` saves
them. `columns.py`, `samplers.py` and `tagging.py` keep track of which row is which, from the data set to the step.

Terms used here and in `step/`:

- A *row* is one example of the user's training set, and its *position* is its index there.
- Its *id* is its value in the `id_column`, or else in a column named "id", or else its position.
- A row's *slot* is its index in the loss history. `SCRATCH_SLOT` takes the records that must not be kept.
- A *stream* is an `IterableDataset`. Its rows have no lasting positions, so only an `id_column` identifies them.
- *Tags* are extra entries in a batch that say which rows it holds. They are removed before the model sees the batch.
- A *filler* is a repeat of a row that only fills up the last batch, so that every process gets as many rows. It has no
  weight and is not recorded. A filler that repeats position n is marked by the position ~n, which is -n - 1.
- A *sequence* is one item of a data set that TRL has prepared. Under packing it holds several rows.
"""
