"""CSV, TSV and Parquet files, each row as the line of JSON that stands for it."""
