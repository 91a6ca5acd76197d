"""Moving items between tasks by their keys, as in a distributed sample sort.

1. *Sample* the keys and choose splitters, which cut the keys' range into buckets.
2. *Partition* each chunk of the input: write its items as one record, ordered by bucket.
3. *Count* the items that each chunk gives to each bucket. Those items are a *piece*.
4. *Collect* a bucket, by reading its piece of each record.

Tasks are sized by the counts and not by the sample, so skewed keys cannot overfill one.
"""
