-- How long each kind of step takes, by its 95th percentile
SELECT
    service, kind, name, count(*) AS times,
    round(median(duration_ms), 1) AS median_ms,
    round(quantile_cont(duration_ms, 0.95), 1) AS p95_ms,
    round(max(duration_ms), 1) AS max_ms
FROM steps
WHERE duration_ms IS NOT NULL AND (service, session_id) IN (FROM production)
GROUP BY ALL
ORDER BY p95_ms DESC, service, name
LIMIT 100
