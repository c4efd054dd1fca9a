-- Why checks gave unknown or error, commonest reason first
SELECT check_name, status, reason, count(*) AS times, arg_max(session_id, start_time) AS latest_session
FROM scores
WHERE status IN ('unknown', 'error') AND case_id IS NULL AND run_id IS NULL AND (service, session_id) IN (FROM production)
GROUP BY ALL
ORDER BY times DESC, check_name, reason
LIMIT 100
