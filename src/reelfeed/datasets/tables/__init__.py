"""CSV, TSV, JSON, JSONL and Parquet files as Arrow tables, and such tables as records."""
