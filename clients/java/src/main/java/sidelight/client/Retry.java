package sidelight.client;

import java.lang.System.Logger.Level;
import java.security.cert.CertificateException;
import java.time.Duration;
import java.util.HashSet;
import java.util.Set;
import java.util.concurrent.CompletionException;
import java.util.concurrent.ThreadLocalRandom;

/** One call's way round the addresses. It pauses or gives up only after a whole round has failed. */
final class Retry {
  private static final System.Logger LOG = System.getLogger("sidelight.client");
  private static final Set<String> RETRIED_CODES = Set.of("UNAVAILABLE", "RESOURCE_EXHAUSTED");
  private static final long FIRST_PAUSE_MILLIS = 100;
  private static final long MAX_PAUSE_MILLIS = 2000;

  private final Transport transport;
  private final long startNanos = System.nanoTime();
  private final Duration wait;
  private final Set<Integer> refusedBy = new HashSet<>();
  private int index;
  private int failures;
  private long longestPauseMillis = FIRST_PAUSE_MILLIS;
  private Duration giveUpAfter;

  Retry(Transport transport, Duration wait) {
    this.transport = transport;
    this.wait = wait;
    index = transport.preferred;
  }

  String address() {
    return transport.addresses.get(index);
  }

  void reset() {
    refusedBy.clear();
    renew();
  }

  /**
   * Renews the time for retries if a stream still showed life after {@code lasted}.
   *
   * <p>An aggregator keeps a stream alive while it waits for a lost agent, and then refuses it. So a short
   * stream that is refused counts only once for each address.
   */
  void credit(Duration lasted, boolean isRefused) {
    boolean wasSteady = lasted.compareTo(transport.retryFor.dividedBy(2)) > 0
        || lasted.compareTo(transport.silence.dividedBy(5)) > 0;
    if (lasted.compareTo(transport.silence) > 0) {
      reset();
    } else if (wasSteady && (!isRefused || refusedBy.add(index))) {
      renew();
    }
  }

  private void renew() {
    failures = 0;
    longestPauseMillis = FIRST_PAUSE_MILLIS;
  }

  /** Gives the time until the next attempt, and throws if there is to be none. */
  long pauseMillis(Throwable thrown) {
    String url = address();
    SidelightException failure = explain(thrown instanceof CompletionException ? thrown.getCause() : thrown);
    if (!RETRIED_CODES.contains(failure.code())) {
      throw new SidelightException(failure.code(), url + ": " + failure.getMessage(), failure.getCause());
    }
    Duration elapsed = Duration.ofNanos(System.nanoTime() - startNanos);
    if (failures++ == 0) {
      giveUpAfter = (elapsed.compareTo(wait) > 0 ? elapsed : wait).plus(transport.retryFor);
    }
    int count = transport.addresses.size();
    index = (index + 1) % count;
    transport.preferred = index;
    boolean endsRound = failures % count == 0;
    if (endsRound && elapsed.compareTo(giveUpAfter) >= 0) {
      String message = "gave up after attempt " + failures + ", at " + url + ": " + failure.getMessage()
          + "; check that the aggregator runs there and whether it needs https://, or raise retryFor";
      throw new SidelightException(failure.code(), message, failure.getCause());
    }
    if (failures <= count) {
      LOG.log(Level.WARNING, "Sidelight at {0} failed, trying again: {1}", url, failure.getMessage());
    }
    if (!endsRound) {
      return 0;
    }
    long pause = ThreadLocalRandom.current().nextLong(longestPauseMillis / 2, longestPauseMillis);
    longestPauseMillis = Math.min(2 * longestPauseMillis, MAX_PAUSE_MILLIS);
    return pause;
  }

  private static SidelightException explain(Throwable failure) {
    if (failure instanceof SidelightException) {
      return (SidelightException) failure;
    }
    for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
      if (cause instanceof CertificateException) {
        String message = "its certificate is not trusted (" + cause.getMessage()
            + "); give its authority as caFile, and use a name that it is made out to";
        return new SidelightException("UNAUTHENTICATED", message, failure);
      }
    }
    return new SidelightException("UNAVAILABLE", failure.toString(), failure);
  }
}
