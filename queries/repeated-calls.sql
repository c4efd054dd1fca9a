-- Sessions that call one tool three times or more with the same arguments
SELECT service, session_id, name AS tool, arguments, count(*) AS calls, count(*) FILTER (failed) AS failures
FROM tool_calls
WHERE arguments IS NOT NULL AND (service, session_id) IN (FROM production)
GROUP BY ALL
HAVING calls >= 3
ORDER BY calls DESC, session_id, tool
LIMIT 100
