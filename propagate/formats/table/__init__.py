"""Results as tables: CSV and Parquet."""
