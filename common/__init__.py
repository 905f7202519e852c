"""What every layer uses: errors, validated records, data files, object storage and the cache folder."""

from repairgym.common.errors import InfrastructureError, InputError, as_input_error, reraise
from repairgym.common.rows import FORMAT_VERSION, MAX_RECORD_BYTES, Row, data_files, encoding_of, open_data, read_rows
from repairgym.common.rows import Padding, TooLarge, read_text, write_rows, write_whole
from repairgym.common.storage import Bucket, cache_folder, copy_folder, is_remote, local_copy, stamp_of, writable
