"""User code that reads its samples from a bucket."""

import os

import toy
from obstore.store import S3Store


class Points(toy.Points):
    def __getitem__(self, index):
        endpoint = os.environ["TOY_ENDPOINT"]
        store = S3Store("runs", endpoint=endpoint, client_options={"allow_http": True})
        assert store.get("ready").bytes() == b"yes"
        return super().__getitem__(index)
