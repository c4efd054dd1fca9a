-- The commonest errors of tools, models and other steps, with long numbers shown as #
SELECT
    service, kind, name, left(regexp_replace(coalesce(error, output), '\b\d{5,}\b', '#', 'g'), 200) AS message,
    count(*) AS times, max(start_time) AS last_seen, arg_max(session_id, start_time) AS latest_session
FROM steps
WHERE failed AND (service, session_id) IN (FROM production)
GROUP BY ALL
ORDER BY times DESC, name, message
LIMIT 100
