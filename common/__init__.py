"""What every layer uses: errors, validated records, data files, object storage and the cache folder."""
