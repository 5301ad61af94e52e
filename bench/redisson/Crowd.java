import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.atomic.LongAdder;
import org.redisson.Redisson;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;
import org.redisson.config.Config;

/**
 * Threads that lock and unlock through Redisson, with its default settings, as the goroutines of
 * crowd.go do. Each line of input is answered with "ok NUMBER" or an error, and its end is the
 * program's.
 *
 * <pre>
 * start ADDRESS CLUSTER CLIENTS THREADS HOT WORKS FAIR
 * mark              waits count from here
 * count             answers the cycles so far
 * stop MILLISECONDS answers the longest wait, in nanoseconds
 * </pre>
 */
public final class Crowd {
  private final List<RedissonClient> clients = new ArrayList<>();
  private final List<Thread> threads = new ArrayList<>();
  private final LongAdder cycles = new LongAdder();
  private final AtomicInteger inside = new AtomicInteger();
  private final AtomicLong worst = new AtomicLong();
  private final AtomicReference<Exception> failure = new AtomicReference<>();
  private final boolean hot;
  private final boolean works;
  private final boolean fair;
  private volatile Long marked;
  private volatile Long stopped;

  public static void main(String[] args) throws Exception {
    // Netty logs a stack trace for each listener that a quick shutdown cuts off.
    java.util.logging.LogManager.getLogManager().reset();
    BufferedReader in = new BufferedReader(new InputStreamReader(System.in));
    Crowd crowd = null;
    for (String line; (line = in.readLine()) != null; ) {
      Scanner words = new Scanner(line);
      try {
        long answer = 0;
        switch (words.next()) {
          case "start" -> crowd = new Crowd(words);
          case "mark" -> crowd.marked = System.nanoTime();
          case "count" -> answer = crowd.count();
          case "stop" -> answer = crowd.stop(words.nextLong());
          default -> throw new IllegalArgumentException(line);
        }
        System.out.println("ok " + answer);
      } catch (Exception e) {
        System.out.println(e.toString().replace('\n', ' '));
      }
    }
    System.exit(0);
  }

  private Crowd(Scanner words) {
    String url = "redis://" + words.next();
    boolean cluster = words.nextBoolean();
    int clientCount = words.nextInt();
    int threadsEach = words.nextInt();
    hot = words.nextBoolean();
    works = words.nextBoolean();
    fair = words.nextBoolean();

    for (int i = 0; i < clientCount; i++) {
      Config config = new Config();
      if (cluster) {
        config.useClusterServers().addNodeAddress(url);
      } else {
        config.useSingleServer().setAddress(url);
      }
      clients.add(Redisson.create(config));
    }
    for (int i = 0; i < clientCount * threadsEach; i++) {
      RedissonClient client = clients.get(i % clientCount);
      String prefix = "order:" + i + ":";
      threads.add(new Thread(() -> loop(client, prefix)));
    }
    // Starting a thread is slow once the others are busy, so all wait for the last.
    synchronized (this) {
      threads.forEach(Thread::start);
    }
  }

  private void loop(RedissonClient client, String prefix) {
    synchronized (this) {}
    try {
      for (long n = 0; stopped == null; n++) {
        String name = hot ? "order:0" : prefix + n;
        RLock lock = fair ? client.getFairLock(name) : client.getLock(name);
        long asked = System.nanoTime();
        lock.lock();
        try {
          work(client, asked);
        } finally {
          lock.unlock();
        }
        cycles.increment();
      }
    } catch (RuntimeException e) {
      failure.compareAndSet(null, e);
    }
  }

  private void work(RedissonClient client, long asked) {
    if (hot) {
      if (marked != null) {
        long until = stopped == null ? System.nanoTime() : stopped;
        worst.accumulateAndGet(until - Math.max(asked, marked), Math::max);
      }
      if (inside.incrementAndGet() > 1) {
        throw new IllegalStateException("two threads held the lock at once");
      }
    }
    if (works) {
      client.getBucket("data").isExists();
    }
    if (hot) {
      inside.decrementAndGet();
    }
  }

  private long count() throws Exception {
    if (failure.get() != null) {
      throw failure.get();
    }
    return cycles.sum();
  }

  private long stop(long limitMillis) throws Exception {
    stopped = System.nanoTime();
    long deadline = System.currentTimeMillis() + limitMillis;
    for (Thread thread : threads) {
      thread.join(Math.max(1, deadline - System.currentTimeMillis()));
      if (thread.isAlive()) {
        failure.compareAndSet(null, new IllegalStateException("calls were still waiting long after the turn"));
      }
    }
    clients.forEach(client -> client.shutdown(0, 5, TimeUnit.SECONDS));
    count();
    return worst.get();
  }
}
