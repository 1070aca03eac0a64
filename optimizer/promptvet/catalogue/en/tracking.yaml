# An MLflow store or UI that cannot be used.
needs_path: 'Databricks needs a path for the experiment, and "{name}" is none. Set it to a path in your workspace, such as /Shared/support-router.'
still_writing: 'Run {run} is still being written to MLflow, so nothing was removed. Try again shortly.'
cannot_delete: '{path}: {cause}. Stop `promptvet ui`, and run this again.'
needs_host: 'The runs are in your Databricks workspace, at "{experiment}". For a link, set DATABRICKS_HOST.'
ui_failed: 'The MLflow UI did not start. See {log_file}.'
port_in_use: '--port: {port} is in use. Give another, or leave the option out.'
