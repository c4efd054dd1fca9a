-- Stored sessions and their cost for each day (UTC) on which they began; a total with an unknown part is NULL
SELECT
    start_time::DATE AS day, service, count(*) AS session_count,
    CASE WHEN count(cost_usd) = count(*) THEN round(sum(cost_usd), 9) END AS cost_usd,
    count(*) - count(cost_usd) AS unpriced_sessions,
    round(avg(cost_usd), 9) AS usd_per_priced_session
FROM sessions
WHERE (service, session_id) IN (FROM production)
GROUP BY day, service
ORDER BY day DESC, service
