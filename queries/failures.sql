-- The latest 100 failed scores, with their reasons
SELECT start_time, check_name, service, session_id, case_id, reason
FROM scores
WHERE status = 'fail' AND run_id IS NULL AND (service, session_id) IN (FROM production)
ORDER BY start_time DESC, check_name, session_id
LIMIT 100
